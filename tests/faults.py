"""What disks do to checkpoints."""

import contextlib
import json
import resource


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def chunks_of(checkpoint, name):
    key = json.loads((checkpoint / "manifest.json").read_text())["tensors"][name]["array"]
    return list((checkpoint / "arrays" / key).glob("[0-9]*"))


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(checkpoint, name):
    """In the last chunk of a tensor."""
    path = max(chunks_of(checkpoint, name))
    content = bytearray(path.read_bytes())
    content[0] ^= 1
    path.write_bytes(content)


@contextlib.contextmanager
def full_disk(size):
    """The kernel refuses to let any file of this process grow beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
