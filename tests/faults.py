"""What disks do to checkpoints."""

import contextlib
import resource


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(checkpoint, tensor):
    """In the stored bytes of `tensor`."""
    raw = tensor.tobytes()
    (path,) = (p for p in checkpoint.rglob("*") if p.is_file() and raw in p.read_bytes())
    content = bytearray(path.read_bytes())
    content[content.index(raw) + len(raw) // 2] ^= 1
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
