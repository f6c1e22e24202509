import re
from html.parser import HTMLParser

from logs import supple, swf


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_the_page_needs_nothing_else(tmp_path):
    name = "<script src=x>{{ 6 * 7 }}"
    log = tmp_path / "<img src=y>.csv"
    log.write_text(f"id,user,submit,wait,run,cpus\n{name},{name},0,5,60,2\n")
    supple("simulate", log, "--processors", 2, "--report", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert all(words in page.text for words in (name, "<img src=y>", "as recorded", "Queue length", "by user"))
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link") or "src" in attributes]


def test_a_job_changes_width_in_the_gantt_chart_and_the_model_is_stated(tmp_path):
    log = swf([(0, 1000, 2, 1000), (215, 215, 1, 215)], 4)
    supple("simulate", "-", "--policy", "equipartition", "--malleable", 1, "--report", tmp_path / "r.html", input=log)
    page = Page(tmp_path / "r.html")
    (band,) = (attributes["d"] for _, attributes in page.tags if attributes.get("class", "").startswith("elastic"))
    assert re.findall(r"V(\d+)", band) == ["0", "75", "0", "300"]  # from the top: 4, 3 and 4 of 4, then the floor
    assert "size 4, 3, 4." in page.text
    assert "Amdahl's law, 80% efficient" in page.text


def test_the_page_does_not_grow_with_the_log(tmp_path):
    sizes = []
    for jobs in (3000, 30_000):
        supple("simulate", "mix", "--jobs", jobs, "--policy", "easy", "--report", tmp_path / "r.html")
        sizes.append((tmp_path / "r.html").stat().st_size)
    assert sizes[1] < 1.5 * sizes[0] < 150_000
