"""A matplotlib figure that shows in a notebook without pyplot, and so keeps no global state."""

import base64
import io

from matplotlib.figure import Figure


class Plot(Figure):
    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=96, layout="constrained")

    def _repr_png_(self) -> bytes:
        data = io.BytesIO()
        self.savefig(data, format="png", metadata={"Software": None})
        return data.getvalue()

    def image_tag(self, description: str) -> str:
        data = base64.b64encode(self._repr_png_()).decode()
        return f'<img alt="{description}" src="data:image/png;base64,{data}">'
