"""How a global batch splits over devices and micro-batches."""

from jzero.config.schema import Batch
from jzero.errors import ConfigError


def resolve(batch: Batch, devices: int) -> Batch:
    """Fills in size, micro and accumulation from those given, as DeepSpeed does."""
    size, micro, accumulation = batch.size, batch.micro, batch.accumulation
    if size is None:
        if micro is None:
            raise ConfigError(
                "The batch size is missing. Set batch.size (DeepSpeed's train_batch_size) "
                "or batch.micro (train_micro_batch_size_per_gpu)."
            )
        size = micro * (accumulation or 1) * devices
    if micro and accumulation and size != micro * accumulation * devices:
        raise ConfigError(
            f"batch.size={size} is not batch.micro={micro} x batch.accumulation={accumulation} x "
            f"{devices} devices = {micro * accumulation * devices}. Correct one, or leave one out."
        )
    if micro:
        _require_multiple(f"batch.size={size}", size, devices, "batch.micro", micro)
    else:
        _require_multiple(f"batch.size={size}", size, devices, "batch.accumulation", accumulation)
        micro = size // (devices * (accumulation or 1))
    return Batch(size, micro, size // (micro * devices))


def training_micro(batch: Batch, devices: int, rows: int) -> int:
    """Rows per micro-batch in a step on `rows` rows, which may be fewer than `batch.size`."""
    if batch != Batch():
        size = resolve(batch, devices).size
        if size is not None and rows > size:
            raise ConfigError(
                f"The batch has {rows} rows, but batch.size is {size}. "
                f"Pass at most {size} rows, or set batch.size={rows}."
            )
    _require_multiple(f"A batch of {rows} rows", rows, devices, "batch.micro", batch.micro)
    return fitting_micro(batch, devices, rows)


def fitting_micro(batch: Batch, devices: int, rows: int) -> int:
    """The largest micro-batch, up to the configured one, that splits `rows` evenly."""
    _require_multiple(f"A batch of {rows} rows", rows, devices)
    local = rows // devices
    limit = local if batch == Batch() else resolve(batch, devices).micro or local
    return next(micro for micro in range(min(limit, local), 0, -1) if local % micro == 0)


def _require_multiple(
    subject: str, rows: int, devices: int, name: str = "", factor: int | None = None
) -> None:
    unit = devices * (factor or 1)
    if rows == 0 or rows % unit:
        parts = f"{devices} devices" + (f" x {name}={factor}" if factor else "")
        below = rows // unit * unit
        nearest = f"{below} or {below + unit}" if below else f"{unit}"
        raise ConfigError(
            f"{subject} does not split over {parts}. Use a multiple of {unit}, such as {nearest}."
        )
