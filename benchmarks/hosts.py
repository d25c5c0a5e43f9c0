"""Two hosts on one machine, as network namespaces. Making them needs root and iproute2."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

FIRST_ADDRESS, DEVICE = "10.77.0.1", "wire"


class Unavailable(Exception):
    pass


@contextlib.contextmanager
def two_hosts(bits_per_second: int | None = None) -> Iterator[list[str]]:
    """The names of two namespaces that are joined by one link, and by nothing else."""
    hosts = [f"tp-ckpt-{os.getpid()}-{n}" for n in range(2)]
    commands = [f"ip link add {DEVICE} netns {hosts[0]} type veth peer name {DEVICE} netns {hosts[1]}"]
    for n, host in enumerate(hosts):
        commands += [f"ip -n {host} addr add 10.77.0.{n + 1}/24 dev {DEVICE}"]
        commands += [f"ip -n {host} link set {device} up" for device in (DEVICE, "lo")]
        if bits_per_second:
            limit = f"tbf rate {bits_per_second}bit burst 256kb latency 50ms"
            commands += [f"tc -n {host} qdisc add dev {DEVICE} root {limit}"]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _run(f"ip netns add {host}")
            stack.callback(_run, f"ip netns delete {host}")
        for command in commands:
            _run(command)
        yield hosts


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}") from error
