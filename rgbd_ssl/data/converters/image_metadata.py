"""Removing metadata from JPEG and PNG files without re-encoding their pixels."""

import re

JPEG_SIGNATURE = b"\xff\xd8"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
END_OF_IMAGE = 0xD9
START_OF_SCAN = 0xDA
FIRST_METADATA_MARKER = 0xE0
"""APP0 to APP15, the extensions and COM follow."""
# Inside a scan, FF00 is a stuffed byte and FFD0 to FFD7 are restart markers.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


def strip_metadata(content: bytes) -> bytes | None:
    """Only the parts that encode pixels, or None if `content` is not a complete JPEG or PNG.

    An EXIF orientation or an Adobe colour transform is dropped too, so the result may decode differently.
    """
    if content.startswith(PNG_SIGNATURE):
        return _strip_png(content)
    return _strip_jpeg(content) if content.startswith(JPEG_SIGNATURE) else None


def _strip_png(content: bytes) -> bytes | None:
    parts = [PNG_SIGNATURE]
    offset = len(PNG_SIGNATURE)
    while offset < len(content):
        chunk_type = content[offset + 4 : offset + 8]
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        if chunk_type in PNG_PIXEL_CHUNKS:
            parts.append(content[offset:end])
        if chunk_type == b"IEND":
            return b"".join(parts)
        offset = end
    return None


def _strip_jpeg(content: bytes) -> bytes | None:
    parts = [JPEG_SIGNATURE]
    offset = len(JPEG_SIGNATURE)
    is_in_scan = False
    while match := _JPEG_MARKER.search(content, offset):
        start = match.start()
        marker = content[start + 1]
        if is_in_scan:
            parts.append(content[offset:start])
        if marker == END_OF_IMAGE:
            return b"".join([*parts, match[0]])
        offset = match.end() + int.from_bytes(content[start + 2 : start + 4])
        if marker < FIRST_METADATA_MARKER:
            parts.append(content[start:offset])
        is_in_scan = marker == START_OF_SCAN
    return None
