"""GPUs are handed out by identity. No test needs a real one."""

import subprocess

import pytest

NVML = """
#include <stdio.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return index == 2 ? 15 : 0; }
int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%ld", device - 1); return 0; }
"""


def visible(puppet):
    return puppet.env["CUDA_VISIBLE_DEVICES"].split(",") if puppet.env["CUDA_VISIBLE_DEVICES"] else []


def test_gpus_are_discovered_through_nvml_and_one_that_is_lost_is_left_out(site):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1"], input=NVML.encode(), check=True)
    site.env["LD_LIBRARY_PATH"] = str(site.work)
    del site.env["CUDA_VISIBLE_DEVICES"]
    assert site.up().json("nodes")[0]["gpus"] == ["GPU-0", "GPU-1", "GPU-3"]


def test_jobs_get_disjoint_gpus_and_one_that_asks_for_none_sees_none(site):
    site.up(cpus=8, gpus=4)
    site.env["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    programs = [site.start(options)[1] for options in ("--gpus 1", "--gres gpu:1", "-G 2", "")]
    assert [visible(program) for program in programs] == [["0"], ["1"], ["2", "3"], []]
    waiting = site.submit("--gpus 1")
    assert "free now: 4 CPUs and 0 GPUs" in site.out("why", waiting)
    programs[1].exit()
    assert visible(site.arrival()) == site.show(waiting)["gpus"] == ["1"]


@pytest.mark.parametrize("given", ["2,3", "GPU-5ebe9f43,GPU-0c1d2e3f"])
def test_a_cluster_hands_out_only_the_gpus_that_it_was_given(site, given):
    site.env["CUDA_VISIBLE_DEVICES"] = given
    assert "only 2 are visible" in site.error("up", "--gpus", 3)
    assert visible(site.up().start("--gpus 2")[1]) == given.split(",")
    assert "the largest node has 2" in site.error("submit", "--gpus", 3, "--", "true")


def test_nodes_on_one_machine_do_not_share_a_gpu(site):
    site.env["CUDA_VISIBLE_DEVICES"] = "4,5,6"
    assert [node["gpus"] for node in site.up(nodes=2).json("nodes")] == [["4", "6"], ["5"]]


def test_each_worker_sees_its_own_gpu_and_gives_it_up_with_its_unit(site):
    site.up(gpus=3).submit("-n 1-3 --gpus-per-task 1 --elastic=workers")
    assert [visible(copy) for copy in site.arrivals(3)] == [["0"], ["1"], ["2"]]
    assert visible(site.start("--gpus 2")[1]) == ["1", "2"]
