"""Reads the scans of `--mode=predict`, and writes its results."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core.model.predict_handler import OutputFile, PredictHandler, RunSubgraph
from lingo.errors import DataError, UserError
from lingo.tasks.volume import geometry, layouts, metrics, nifti, preparation, ranges
from lingo.tasks.volume.cases import Case, Scan
from lingo.tasks.volume.facts import ScanStatistics
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.labelling import Labeller

_log = logging.getLogger(__name__)


class VolumeHandler(PredictHandler):
    """Writes each case's labels, and on request its probabilities and feature maps.

    Args:
        volumes: The training input.
        labeller: Prepares each scan, and slides windows over it.
        write_probs: Whether to write the probabilities.
        num_map_channels: How many channels the feature maps have in all.
    """

    suffixes = nifti.SUFFIXES
    batch_size = 1
    output_files = "required"

    def __init__(
        self, volumes: VolumeInput, labeller: Labeller, write_probs: bool, num_map_channels: int
    ) -> None:
        self._volumes, self._labeller = volumes, labeller
        self._write_probs, self._num_map_channels = write_probs, num_map_channels
        self._num_channels = volumes.params.num_channels

    def IsPartOfAnother(self, path: Path) -> bool:
        return layouts.IsLaterChannel(path, self._num_channels)

    def Read(self, path: Path) -> Iterable[tuple[str, Any]]:
        for case in layouts.Unlabelled(path, self._num_channels, self.encoding):
            yield str(case.images[0]), case

    def ReadArray(self, array: np.ndarray, name: str) -> Any:
        raise UserError(
            f"{name}: an array does not say how large its voxels are, or which way its axes run. "
            "Save it with nibabel.Nifti1Image(array, affine).to_filename(path), and give that "
            "path in inputs."
        )

    def OtherFiles(self, path: Path) -> Iterable[Path]:
        return (file for _, case in self.Read(path) for file in case.files)

    def OutputName(self, example: Case) -> str:
        return example.name

    def Predict(self, examples: Sequence[Any], run: RunSubgraph) -> Iterable[Mapping[str, Any]]:
        return [self._Predict(case, run) for case in examples]

    def _Predict(self, case: Case, run: RunSubgraph) -> dict[str, Any]:
        volumes = self._volumes
        scan = volumes.AsUsed(case).Read()
        case.CheckChannels(scan.image.shape[3], self._num_channels)
        with case.Naming():
            self._CheckRanges(scan)
        self._CheckSizeOfMaps(scan)
        grid, mask, values = scan.grid, scan.mask, volumes.params.label_values
        _log.info("Labelling %s, of %s voxels.", case.name, nifti.Dimensions(grid.shape))
        classes, blended, frame = self._labeller.Segment(
            case.name, scan, lambda batch: run("window", image=batch)
        )

        def WriteMap(key: str, path: Path) -> None:
            background = np.arange(len(values)) == 0
            voxels = frame.ToFileGrid(blended.pop(key), background if key == "probs" else 0)
            if key == "probs" and mask is not None:
                voxels[~mask] = background
            grid.Write(path, voxels)

        dtype = np.result_type(*map(np.min_scalar_type, values))
        write = functools.partial(grid.Write, voxels=np.array(values, dtype)[classes])
        counts = np.bincount(classes.ravel(), minlength=len(values))
        millilitres = counts * abs(np.linalg.det(grid.affine)) / 1000
        result = {
            "output": OutputFile(".nii.gz", write),
            "millilitres": dict(zip(map(str, values[1:]), millilitres[1:].round(4), strict=True)),
        }
        if names := metrics.NameOfEach(volumes.params.label_names):
            result["label_names"] = names
        for key in blended:
            if key != "probs" or self._write_probs:
                result[key] = OutputFile(f"_{key}.nii.gz", functools.partial(WriteMap, key))
        return result

    def _CheckRanges(self, scan: Scan) -> None:
        p = self._volumes.params
        if p.seen and not geometry.IsBlank(scan.image):
            statistics = ScanStatistics.Of(scan.image, scan.grid, preparation.TrimmedBox(scan, p))
            ranges.Check(ranges.InHounsfieldUnits(statistics, p), p)

    def _CheckSizeOfMaps(self, scan: Scan) -> None:
        channels = self._num_map_channels
        shapes = (scan.grid.shape, geometry.Frame(scan.grid, self._volumes.params.spacing).shape)
        if (count := channels * max(map(math.prod, shapes))) > nifti.MAX_VALUES:
            raise DataError(
                f"its {channels:,} feature channels would take {4 * count / 2**30:.1f} GiB, and "
                "the limit is 4. Choose a few with task.feature_channels."
            )
