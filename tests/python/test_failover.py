"""A run whose daemons are killed and restarted ends with the weights of one that is left alone."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranks
from conftest import Daemon
from test_training import batches, counters, loss, new_model

IPS = ["198.18.0.253", "198.18.0.254"]
# With two, the order of a float sum could not matter.
SIZE = 3


@pytest.fixture
def daemons(tmp_path):
    """They are on a bridge, to which `train` cables its host."""
    addresses = [f"address add {ip}/24 dev br0" for ip in IPS]
    ranks.ip("link add br0 type bridge", *addresses, "link set br0 up")
    with (
        closing(Daemon(tmp_path, IPS[0], "br0")) as first,
        closing(Daemon(tmp_path, IPS[1], "br0")) as second,
    ):
        yield [first, second]
    ranks.ip("link delete br0")


def train(rank, size, fabric, notes, steps):
    """Without a number of steps, it goes on until `disturb` has had enough."""
    ranks.unshare(ranks.CLONE_NEWNET)
    port = f"port{os.getpid()}"
    ranks.ip(f"link add eth0 type veth peer {port} netns {fabric}")
    subprocess.check_call(f"nsenter -n -t {fabric} ip link set {port} master br0 up", shell=True)
    ranks.bring_up(rank)
    with ranks.world(rank, size):
        model = DistributedDataParallel(new_model(), bucket_cap_mb=0.1)
        optimizer, step = torch.optim.Adam(model.parameters()), 0
        while step != steps:
            optimizer.zero_grad()
            loss(model, batches(size, step)[rank]).backward()
            optimizer.step()
            step += 1
            if rank == 0:
                (notes / "shares").write_text(f"{counters().shares}\n")
            dist.broadcast(is_enough := torch.tensor(int((notes / "enough").exists())), 0)
            steps = step if steps is None and is_enough else steps
        weights = torch.cat([it.detach().flatten() for it in model.parameters()])
        assert weights.isfinite().all()
        return step, hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def disturb(daemons, notes, embeds):
    def has_stepped_without(victims):
        shares = (notes / "shares").read_text()
        return shares and not any(it.controller in shares for it in victims)

    def wait_for_sums():
        ranks.wait_until(lambda: all(it.bytes_received() > 2 << 20 for it in daemons))

    try:
        for victims in daemons[:1], daemons[1:], daemons:
            wait_for_sums()
            for victim in victims:
                victim.close()
            # With no share left, the step waits for a daemon to return.
            if embeds or victims != daemons:
                ranks.wait_until(lambda victims=victims: has_stepped_without(victims))
            for victim in victims:
                victim.start()
        wait_for_sums()
    finally:
        (notes / "enough").touch()


@pytest.mark.parametrize("embeds", [True, False])
def test_the_weights_are_the_same_bit_for_bit(daemons, tmp_path, embeds):
    env = {
        "SWML_CONTROLLER": ",".join(IPS),
        "SWML_EMBED": str(int(embeds)),
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    (tmp_path / "shares").touch()
    with ThreadPoolExecutor() as pool:
        disturbance = pool.submit(disturb, daemons, tmp_path, embeds)
        disturbed = ranks.run(train, SIZE, os.getpid(), tmp_path, None, env=env)
        disturbance.result()
    steps, weights = disturbed[0]
    left_alone = ranks.run(train, SIZE, os.getpid(), tmp_path, steps, env=env)
    assert disturbed == left_alone == [(steps, weights)] * SIZE
