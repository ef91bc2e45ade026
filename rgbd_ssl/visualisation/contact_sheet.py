"""A contact sheet of depth over colour."""

import math
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont, ImageOps

from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.errors import UnreadableFileError, require
from rgbd_ssl.outputs import check_output_file
from rgbd_ssl.visualisation.boxes import draw_boxes
from rgbd_ssl.visualisation.images import has_comment, render_depth, save_image

MAX_FRAME_COUNT = 16
MAX_COLUMN_COUNT = 4
CELL_WIDTH = 392
MAX_CELL_HEIGHT = 800
TITLE_HEIGHT = 22
MAX_TITLE_LENGTH = 44
CELL_GAP = 8
SHEET_COMMENT = "Contact sheet written by rgbd-ssl inspect"


def check_sheet_output(path: Path) -> None:
    check_output_file(path, lambda existing_path: has_comment(existing_path, SHEET_COMMENT), "a contact sheet")


def draw_contact_sheet(frames: FrameDataset, path: Path) -> None:
    """Write a grid of frames with their 3D boxes. Depth is blended over colour, which reveals misregistration."""
    check_sheet_output(path)
    subset = frames.select_annotated().subsample_frames(MAX_FRAME_COUNT)
    class_names = frames.info.box_class_names or frames.info.class_names
    results = list(read_in_parallel(lambda index: _draw_cell(subset.read_frame(index), class_names), len(subset)))
    cells = [result for result in results if not isinstance(result, UnreadableFileError)]
    require(cells, str(results[0]))
    column_count = min(MAX_COLUMN_COUNT, len(cells))
    row_count = math.ceil(len(cells) / column_count)
    column_width = CELL_WIDTH + CELL_GAP
    row_height = max(cell.height for cell in cells) + CELL_GAP
    sheet = Image.new("RGB", (column_count * column_width, row_count * row_height), "white")
    for index, cell in enumerate(cells):
        row, column = divmod(index, column_count)
        sheet.paste(cell, (column * column_width + CELL_GAP // 2, row * row_height))
    save_image(sheet, path, SHEET_COMMENT)


def _draw_cell(frame: Frame, class_names: list[str]) -> Image.Image:
    height, width = frame.size
    scale_factor = min(CELL_WIDTH / width, MAX_CELL_HEIGHT / height)
    frame = frame.resize_frame((max(1, round(scale_factor * height)), max(1, round(scale_factor * width))))
    overlay = (0.55 * frame.rgb + 0.45 * render_depth(frame.depth)).byte()
    if frame.boxes:
        captions = [class_names[index] for index in frame.boxes.classes.tolist()]
        image = draw_boxes(overlay, frame.resolve_intrinsics(), frame.boxes, captions)
    else:
        image = Image.fromarray(overlay.permute(1, 2, 0).numpy())
    cell = ImageOps.expand(image, (0, TITLE_HEIGHT, CELL_WIDTH - image.width, 0), "white")
    # Pillow's default font has Latin glyphs only.
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 13)
    title = frame.id[-MAX_TITLE_LENGTH:].encode(errors="replace").decode()
    ImageDraw.Draw(cell).text((0, 4), title, "black", font)
    return cell
