"""TensorBoard's event records, for scalars.

The libraries that write these open files by themselves and only append, which a bucket cannot do,
and they import PyTorch or TensorFlow. The format is a few protobuf fields in a TFRecord frame.
"""

import struct

import google_crc32c

from attn_jax.metrics_file import Line


def scalars(line: Line) -> bytes:
    """An `Event` whose wall time is the run's own seconds."""
    values = (
        _nested(1, _nested(1, name.encode()) + struct.pack("<Bf", 2 << 3 | 5, value))
        for name, value in line.items()
        if name != "step"
    )
    time = struct.pack("<Bd", 1 << 3 | 1, line.get("seconds", 0))
    return _framed(
        time + _varint(2 << 3) + _varint(int(line["step"])) + _nested(5, b"".join(values))
    )


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _framed(content: bytes) -> bytes:
    def checked(part: bytes) -> bytes:
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(content))) + checked(content)


HEADER = _framed(_nested(3, b"brain.Event:2"))
