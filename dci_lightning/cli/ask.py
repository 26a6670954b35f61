"""`lightning ask`."""

import json
from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dci_lightning.inference.predictor import Predictor
from dci_lightning.utils.errors import escape_control_characters, require
from dci_lightning.utils.files import write_atomically

# The PNG text field that marks a file as one of our heat maps, which a later one may replace.
HEATMAP_MARKER = ("Software", "dci-lightning heat map")


def ask(
    ckpt_path: str,
    image: list[str],
    question: list[str],
    choice: list[str] | None,
    heatmap: str | None,
    as_json: bool,
    abstain: bool,
) -> None:
    if heatmap:
        path = Path(heatmap).expanduser()
        require(path.suffix.lower() == ".png", f"--heatmap must name a .png file, not {heatmap}.")
        require(
            not path.exists()
            or (_is_heatmap(path) and not any(Path(name).exists() and path.samefile(name) for name in image)),
            f"--heatmap would overwrite {path}, which is the input or is not a heat map. Choose another name.",
        )
        require(len(question) == 1, "--heatmap explains one answer. Give one --question.")
    predictor = Predictor(ckpt_path, abstain=abstain)
    require(not heatmap or predictor.model.heatmap_method, "This model has no heat maps. Omit --heatmap.")
    decoded = predictor.read_images(image)
    for explanation in [predictor.explain(decoded, text, choice, with_heatmaps=bool(heatmap)) for text in question]:
        if heatmap:
            (info := PngInfo()).add_text(*HEATMAP_MARKER)
            with write_atomically(path) as temporary_path:
                explanation.draw_figure().save(temporary_path, "PNG", pnginfo=info)
        answer = explanation.answer
        if as_json:
            print(
                json.dumps(answer.to_dict() | {"prototypes": explanation.prototypes, "concepts": explanation.concepts})
            )
        else:
            lines = [explanation.format_answer(), *explanation.describe()]
            print("\n  ".join(map(escape_control_characters, lines)))


def _is_heatmap(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as file:
        return HEATMAP_MARKER in file.info.items()
    return False
