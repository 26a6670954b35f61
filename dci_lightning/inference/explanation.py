"""An answer with its heat map, and their pictures."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from dci_lightning.data.records import Box
from dci_lightning.models.base.answers import Answer
from dci_lightning.utils.errors import escape_control_characters, require

MAX_OVERLAY_SIDE = 1024
COLORMAP = "turbo"
PANEL_INCHES = 4.5
# Matplotlib's own font has no Chinese. Those that are installed supply the missing glyphs.
FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Micro Hei")


@dataclass(frozen=True)
class Explanation:
    """An answer, and what it was based on.

    Attributes:
        heatmaps: Over each image's patch grid, from 0 to 1 on one scale. All zeros if the answer is withheld.
        method: The name of the heat map's method. Empty if the model has none, or if none was requested.
        prototypes: The prototypes with the most attention in the backdoor adjustment, and their share of it.
        concepts: The same for the concepts.
    """

    answer: Answer
    images: list[Image.Image]
    question: str
    heatmaps: np.ndarray
    method: str
    prototypes: dict[int, float]
    concepts: dict[str, float]

    @property
    def image(self) -> Image.Image:
        require(len(self.images) == 1, f"The question has {len(self.images)} images. Use `images`.")
        return self.images[0]

    @property
    def heatmap(self) -> np.ndarray:
        require(len(self.images) == 1, f"The question has {len(self.images)} images. Use `heatmaps`.")
        return self.heatmaps[0]

    def picture(self) -> Image.Image:
        """Return the image in its own aspect ratio, colored where the heat map is high. Several are tiled."""
        require(self.method, "The explanation has no heat maps: the model has none, or with_heatmaps was false.")
        return tile_images([*map(_overlay_heatmap, self.images, self.heatmaps)])

    def draw_figure(self, boxes: Sequence[Box] = ()) -> Image.Image:
        """Return the image beside `picture`, with the question, the answer, a color bar and `boxes`, in pixels."""
        return draw_explanations({"": self}, boxes)

    def format_answer(self) -> str:
        if not self.answer.answer:
            return f"No answer. {self.answer.reason}"
        return f"{self.answer.answer} ({self.answer.confidence:.0%})"

    def describe(self) -> list[str]:
        """One line for each of the alternatives, prototypes and concepts that exist, and for any warning."""
        groups: dict[str, dict] = {
            "alternatives": dict(self.answer.alternatives),
            "prototypes": self.prototypes,
            "concepts": self.concepts,
        }
        lines = [
            f"{label}: " + ", ".join(f"{name} ({share:.0%})" for name, share in shares.items())
            for label, shares in groups.items()
            if shares
        ]
        return [*lines, self.answer.reason] if self.answer.answer and self.answer.reason else lines


def _overlay_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    from matplotlib import colormaps

    image = shrink_image(image)
    heatmap = np.asarray(Image.fromarray(heatmap).resize(image.size, Image.Resampling.BICUBIC)).clip(0, 1)
    colors = Image.fromarray(colormaps[COLORMAP](heatmap, bytes=True)[..., :3])
    return Image.composite(colors, image, Image.fromarray((150 * np.sqrt(heatmap)).astype(np.uint8)))


def draw_explanations(
    explanations: Mapping[str, Explanation], boxes: Sequence[Box] = (), reference_answer: str = ""
) -> Image.Image:
    """Draw one question's images, and each model's heat maps for it. `explanations` is by model name."""
    from matplotlib import cm, font_manager, rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    first, panel_count = next(iter(explanations.values())), 1 + len(explanations)
    original, is_single = tile_images(first.images), len(first.images) == 1
    (width, height), title = (first.image.size, "Image") if is_single else (original.size, "Images")
    panels = [(original, [f"Reference answer: {reference_answer}" if reference_answer else title])]
    panels += [
        (explanation.picture(), [name, explanation.format_answer()]) for name, explanation in explanations.items()
    ]
    fonts = ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in font_manager.get_font_names())]
    # Users' text must not be parsed as mathematics.
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.family": fonts, "font.size": 12}):
        panel_height = PANEL_INCHES * min(max(height / width, 0.5), 1.5)
        figure = Figure((PANEL_INCHES * panel_count + 1, panel_height + 1.1), dpi=110, layout="compressed")
        figure.suptitle(_wrap_text(first.question, 42 * panel_count), fontweight="bold")
        for axes, (picture, lines) in zip(figure.subplots(1, panel_count), panels, strict=True):
            axes.imshow(picture, extent=(0, width, height, 0))
            axes.set_title("\n".join(_wrap_text(line, 44) for line in lines if line), fontsize=12)
            axes.set_axis_off()
            for left, top, right, bottom in boxes:
                axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="lime", lw=1.5))
        label = " / ".join(dict.fromkeys(explanation.method for explanation in explanations.values()))
        figure.colorbar(cm.ScalarMappable(cmap=COLORMAP), ax=figure.axes, label=f"{label}, relative to its peak")
        figure.savefig(buffer := io.BytesIO(), format="png")
    return Image.open(buffer).convert("RGB")


def shrink_image(image: Image.Image) -> Image.Image:
    (image := image.copy()).thumbnail((MAX_OVERLAY_SIDE, MAX_OVERLAY_SIDE))
    return image


def tile_images(images: Sequence[Image.Image]) -> Image.Image:
    """Return one image, or several numbered from 1 in a grid, at most `MAX_OVERLAY_SIDE` wide."""
    if len(images) == 1:
        return shrink_image(images[0])
    column_count = math.ceil(math.sqrt(len(images)))
    side = MAX_OVERLAY_SIDE // column_count
    canvas = Image.new("RGB", (side * column_count, side * math.ceil(len(images) / column_count)), "white")
    for index, image in enumerate(images):
        tile = ImageOps.pad(image, (side - 4, side - 4))
        ImageDraw.Draw(tile).text((6, 2), str(index + 1), "white", font_size=36, stroke_width=3, stroke_fill="black")
        canvas.paste(tile, (index % column_count * side + 2, index // column_count * side + 2))
    return canvas


def _wrap_text(text: str, width: int) -> str:
    return textwrap.fill(escape_control_characters(" ".join(text.split())), width, max_lines=3, placeholder=" …")
