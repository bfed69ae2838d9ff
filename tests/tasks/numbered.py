"""Writes numbered examples for each task. Two with the same number have the same content.

`Write(root, {folder: numbers})` puts each list in a folder, in a layout that the task reads.
`Row(folder, number, place)` writes one example's files, and gives its cells in a table.
"""

import csv
import re
import shutil

import numpy as np
from PIL import Image

from lingo.core import pretrained, tokenizers
from lingo.tasks.asr.input_generator import SpeechInput
from lingo.tasks.car.kitti_input import KittiInput
from lingo.tasks.image.own_input import PictureInput
from lingo.tasks.lm.corpus_input import CorpusInput
from lingo.tasks.mt.own_input import ParallelTextInput
from lingo.tasks.text.input_generator import TextInput
from lingo.tasks.volume.input_generator import VolumeInput
from tests.tasks.asr import made_up as speech
from tests.tasks.car import made_up as scenes
from tests.tasks.text.made_up import TINY
from tests.tasks.volume import made_up as volumes


def Numbers(examples):
    return sorted(int(re.search(r"n(\d+)", x.text or x.name)[1]) for x in examples)


class _Task:
    defaults = ()

    def Params(self, **params):
        return self.cls.Params(**dict(self.defaults) | params)

    def Write(self, root, folders):
        for name, numbers in folders.items():
            (root / name).mkdir(parents=True, exist_ok=True)
            self.WriteFolder(root / name, numbers)
        return root

    def WriteFolder(self, folder, numbers):
        rows = [self.Row(folder, number, place) for place, number in enumerate(numbers)]
        with (folder / "list.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


class Pictures(_Task):
    cls, defaults = PictureInput, (("class_names", ["a", "b"]),)

    def Row(self, folder, number, place):
        noise = np.random.default_rng(number).integers(256, size=[8, 8], dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"n{number}_{place}.png")
        return {"path": f"n{number}_{place}.png", "label": "ab"[number % 2]}

    def WriteFolder(self, folder, numbers):
        for place, number in enumerate(numbers):
            (folder / "ab"[number % 2]).mkdir(exist_ok=True)
            self.Row(folder / "ab"[number % 2], number, place)


class Text(_Task):
    cls, defaults = CorpusInput, (("tokenizer", tokenizers.ByteTokenizer.Params()),)

    def Line(self, number):
        return f"This is the line n{number}, which is long enough to be a passage of its own.\n"

    def WriteFolder(self, folder, numbers):
        (folder / "a.txt").write_text("".join(map(self.Line, numbers)))


class Pairs(_Task):
    cls, defaults = ParallelTextInput, (("tokenizer", tokenizers.ByteTokenizer.Params()),)

    def Row(self, folder, number, place):
        return {"source": f"dog n{number}", "target": f"Hund {number}"}


class LabelledTexts(_Task):
    cls, defaults = TextInput, (("class_names", ["a", "b"]),)

    def Params(self, **params):
        tokenizer = pretrained.HubTokenizer.Params(tokenizer_json=str(TINY / "bert/tokenizer.json"))
        return super().Params(tokenizer=tokenizer, **params)

    def Row(self, folder, number, place):
        return {"text": f"dog n{number}", "label": "ab"[number % 2]}


class Recordings(_Task):
    cls = SpeechInput

    def Row(self, folder, number, place):
        speech.Save(folder / f"n{number}_{place}.wav", speech.Speak("ace", take=number))
        return {"path": f"n{number}_{place}.wav", "text": "ace"}


class Volumes(_Task):
    cls, defaults = VolumeInput, (("label_values", list(volumes.LABELS)),)

    def Row(self, folder, number, place):
        name = f"n{number}_p{place}.nii"
        for kind, voxels in zip(("images", "labels"), volumes.Arrays(number), strict=True):
            volumes.Save(folder / kind / name, voxels)
        return {"image": f"images/{name}", "label": f"labels/{name}"}

    def WriteFolder(self, folder, numbers):
        for place, number in enumerate(numbers):
            self.Row(folder, number, place)


class Frames(_Task):
    """Its folders are KITTI's lists, `train` and `val`."""

    cls = KittiInput

    def Write(self, root, folders):
        made = scenes.Write(root / "made", frames=1 + max(map(max, folders.values())))
        for split, numbers in folders.items():
            names = [f"n{number}_{split}{place}" for place, number in enumerate(numbers)]
            (root / f"{split}.txt").write_text("\n".join(names))
            for name, number in zip(names, numbers, strict=True):
                for path in made.glob(f"training/*/{number:06d}.*"):
                    (root / path.parent.name).mkdir(exist_ok=True)
                    shutil.copy(path, root / path.parent.name / f"{name}{path.suffix}")
        shutil.rmtree(made)
        return root


TASKS = {
    "asr": Recordings(),
    "car": Frames(),
    "image": Pictures(),
    "lm": Text(),
    "mt": Pairs(),
    "text": LabelledTexts(),
    "volume": Volumes(),
}
