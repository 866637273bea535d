"""The figure that every picture is drawn on."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from ssnet_torch.runtime.files import atomic_path


class Picture(Figure):
    """A figure that needs no pyplot, and so no display and no closing."""

    def write(self, path: Path) -> None:
        """Make or replace a file, in the format of its suffix or else as a PNG."""
        with atomic_path(path) as partial:
            self.savefig(partial, format=path.suffix[1:] or "png")

    def _repr_png_(self) -> bytes:
        # A notebook shows a plain Figure only once pyplot has been used.
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()
