"""Past a limit, the answer is a message. One process tries them all, with little memory to spare and no network."""

import contextlib
import io
import json
import os
import re
import socket
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from PIL import Image

from tests.photos import BACKBONE, write_classes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
SPARE = 2**29
EVALUATE = f"evaluate photos --folds 2 --device cpu --no-pretrained --backbone {BACKBONE}"
COMMANDS = {
    "evaluate huge --device cpu": r"20000\.png: it is over the limit of 178,956,970 pixels",
    f"{EVALUATE} --recipes dspmk --set levels=12": "past the limit of 1,048,576: lower levels",
    f"{EVALUATE} --recipes fisher_sift --set num_codewords=100000000": "past the limit.*num_codewords",
    f"{EVALUATE} --recipes gap --set scales=[4096]": "Out of memory. Lower the batch size",
    "demo": "Could not download the pretrained weights of 'vit_",
}


def messages_under_a_cap():
    import resource
    import time

    import timm

    import ssnet_torch.retrieval.protocols
    from ssnet_torch.cli import main
    from ssnet_torch.data import ImageSet
    from ssnet_torch.models.fitting.driver import solved_model

    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + SPARE, held + SPARE))
    messages, waits = {}, []
    time.sleep = waits.append
    for command in COMMANDS:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            messages[command] = (main(command.split()), printed.getvalue())
    many = ImageSet.from_paths(["never read.png"] * 30_002, [0, 1] * 15_001)
    calls = {
        "gram": lambda: solved_model("dspmk", BACKBONE, many, pretrained=False, settings={}),
        "head": lambda: ssnet_torch.replace_head(timm.create_model(BACKBONE), "spatial_pyramid", 1000, levels=9),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError) as raised:
            call()
        messages[name] = str(raised.value)
    return messages | {"waits": waits}


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_classes(folder / "photos", [2, 2])
    huge = write_classes(folder / "huge", [2, 2]) / "down" / "20000.png"
    Image.new("RGB", (1, 1)).save(huge)
    png = huge.read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    huge.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It never listens, so connections are refused.
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        hub |= dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "SSNET_CACHE"], str(folder / "caches"))
        alone = {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, cwd=folder, env=os.environ | hub | alone, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_names_the_limit_and_the_cure(messages, command):
    status, message = messages[command]
    assert status == 1 and re.search(COMMANDS[command], message) and len(message) < 400, message


def test_a_gram_matrix_and_a_head_are_refused_before_they_are_allocated(messages):
    assert "at most 30,000 training images" in messages["gram"] and "head='ridge'" in messages["gram"]
    assert "past the limit of 1,048,576: lower levels" in messages["head"]


def test_a_hub_out_of_reach_is_not_waited_for(messages):
    assert messages["waits"] == []


if __name__ == "__main__":
    print(json.dumps(messages_under_a_cap()))
