import re
from pathlib import Path


def test_the_code_in_the_page_on_pools_runs():
    page, names = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), names)
    assert names["logits"].argmax(1).tolist() == [0, 1] * 4
