import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "hosts", "world")

from harness import NOBODY, Site, as_nobody, needs_root  # noqa: E402
from hosts import Network  # noqa: E402


@pytest.fixture
def site(monkeypatch):
    """A state directory with no cluster up yet. Other users may enter its parent, as they may /home."""
    directory = Path(tempfile.mkdtemp(prefix="test-supple-")).resolve()
    directory.chmod(0o755)
    made = Site(directory)
    monkeypatch.chdir(made.work)
    monkeypatch.setenv("SLURM_JOB_ID", made.env["SLURM_JOB_ID"])
    try:
        yield made
        made.close()
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def cluster(site):
    """One node of 4 CPUs."""
    return site.up()


@pytest.fixture
def listening(site):
    """No node yet, and a listener on loopback."""
    return site.up(nodes=0, listen="127.0.0.1:0")


@pytest.fixture
def network(site):
    """Hosts in namespaces of their own. The site's commands run on the first."""
    if os.geteuid() or not all(map(shutil.which, ["ip", "nft", "nsenter", "unshare"])):
        pytest.skip("it needs root, iproute2, nftables and util-linux")
    with closing(Network(site)) as made:
        yield made


@pytest.fixture
def unprivileged(site):
    """Like `site`, with every command run by a user who is not root."""
    if os.geteuid() == 0:
        for directory in (site.work.parent, site.work):
            os.chown(directory, NOBODY, NOBODY)
        site.prefix = as_nobody()
    return site


@pytest.fixture(params=[pytest.param("site", id="root", marks=needs_root), pytest.param("unprivileged", id="user")])
def either_user(request):
    return request.getfixturevalue(request.param)
