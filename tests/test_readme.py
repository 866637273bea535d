import re
import shlex
import shutil
from pathlib import Path

from ssnet_torch.cli import main
from tests.photos import BACKBONE, write_classes

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_its_examples_run(tmp_path, monkeypatch):
    """As written, but with a tiny random network in place of each download."""
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: create(BACKBONE))
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), [3, 3])
    shutil.copy(write_classes(Path("new_photos"), [1], first=9) / "across" / "9.png", "query.jpg")

    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", README, flags=re.DOTALL)), names)
    assert names["logits"].argmax(1).tolist() == [0]
    for command in re.findall(r"(?:^|&& )ssnet ((?!demo)[^#&\n]+)", README, flags=re.MULTILINE):
        assert main(shlex.split(command)) == 0
    assert ",across," in Path("predictions.csv").read_text()


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = {
        (page.parent / link).resolve()
        for page in pages
        for link in re.findall(r"\]\(([\w/.-]+)[#)]", page.read_text("utf-8"))
    }
    assert {link for link in links if not link.exists()} == set()
    assert {page.resolve() for page in pages[1:]} <= links
