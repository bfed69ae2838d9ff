"""KITTI's files: labels and results, calibration, and scans. No TensorFlow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lingo.core.data.readers import folders, text
from lingo.errors import DataError
from lingo.tasks.car import geometry

MAX_POINTS = 1 << 22
"""Over thirty times what KITTI's scanner gives."""
KITTI_IMAGE_SIZE = (1242, 375)
"""The largest of KITTI's own images."""
_POINT_BYTES = 16
_PROBED_POINTS = 1024
_MAX_LINE_CHARS = 4096
_MAX_CAR_HEIGHT = 3.0  # In metres. KITTI's highest has 2.5.
_MAX_RADIANS = 4 * math.pi  # Some programs do not wrap their angles, and -10 stands for none.
_FIELDS = (
    *("type", "truncation", "occlusion", "alpha", "left", "top", "right", "bottom"),
    *("height", "width", "length", "x", "y", "z", "rotation_y", "score"),
)
_MATRICES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
_TRACKING_NAMES = {"R_rect": "R0_rect", "Tr_velo_cam": "Tr_velo_to_cam"}
# From the camera's axes (right, down, forward) to those of a box (forward, left, up).
_UPRIGHT = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], np.float64)


@dataclasses.dataclass(frozen=True)
class Objects:
    """The lines of a label or result file."""

    types: np.ndarray
    """`[objects]` strings."""
    values: np.ndarray
    """`[objects, 15]`: the numbers of each line, of which the last is the score, or 0."""

    @classmethod
    def Join(cls, parts: Sequence[Objects]) -> Objects:
        return cls(
            np.concatenate([np.zeros(0, str), *(part.types for part in parts)]),
            np.concatenate([np.zeros((0, 15)), *(part.values for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.types)

    def __getitem__(self, rows: np.ndarray) -> Objects:
        return Objects(self.types[rows], self.values[rows])

    def Are(self, *names: str) -> np.ndarray:
        """Returns a mask of the objects that have one of these types, in any letter case."""
        wanted = {name.lower() for name in names}
        return np.isin(self.types, [t for t in set(self.types.tolist()) if t.lower() in wanted])

    @property
    def truncation(self) -> np.ndarray:
        return self.values[:, 0]

    @property
    def occlusion(self) -> np.ndarray:
        return self.values[:, 1]

    @property
    def alpha(self) -> np.ndarray:
        """The heading as the camera sees it."""
        return self.values[:, 2]

    @property
    def image_boxes(self) -> np.ndarray:
        """`[objects, 4]`: left, top, right and bottom, in pixels."""
        return self.values[:, 3:7]

    @property
    def heights_in_pixels(self) -> np.ndarray:
        return np.asarray(abs(self.values[:, 6] - self.values[:, 4]))

    @property
    def boxes(self) -> np.ndarray:
        """`[objects, 7]` about the camera, with x forward, y left and z up."""
        height, width, length, x, y, z, rotation = self.values[:, 7:14].T
        return np.stack([z, -x, height / 2 - y, length, width, height, -rotation - math.pi / 2], 1)

    @property
    def scores(self) -> np.ndarray:
        return self.values[:, 14]

    def ToText(self) -> str:
        """A result file."""
        return "".join(
            f"{name} {' '.join(np.format_float_positional(x, trim='-') for x in row)}\n"
            for name, row in zip(self.types, self.values, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The transforms from one frame's scan to its labels and to its image."""

    scan_to_camera: np.ndarray
    """`[4, 4]`, to the frame of `Objects.boxes`."""
    camera_to_image: np.ndarray
    """`[3, 4]`, from that frame to the left colour image."""
    image_size: tuple[int, int]
    """The width and height of the left colour image."""

    @property
    def focal_length(self) -> float:
        """The left colour camera's focal length, in pixels."""
        return float((self.camera_to_image @ _UPRIGHT)[0, 0])

    def IsInView(self, points: np.ndarray) -> np.ndarray:
        """Which of a scan's `[points, 3]` fall in the image. KITTI labels nothing outside it."""
        matrix = self.camera_to_image @ self.scan_to_camera
        x, y, depth = matrix[:, :3] @ points.T + matrix[:, 3:]
        width, height = self.image_size
        return np.asarray((x >= 0) & (x < width * depth) & (y >= 0) & (y < height * depth))

    def ScanBoxes(self, objects: Objects) -> np.ndarray:
        """The objects' `[objects, 7]` boxes in the scan's frame."""
        inverse = np.linalg.inv(self.scan_to_camera)
        return np.asarray(geometry.TransformBBoxes3D(objects.boxes, inverse))

    def Results(self, types: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> Objects:
        """The lines for detections in the scan's frame, less those outside the image."""
        boxes = geometry.TransformBBoxes3D(boxes, self.scan_to_camera)
        pixels = geometry.PointsToImagePlane(geometry.BBoxCorners(boxes), self.camera_to_image)
        pixels = pixels.clip(0, np.subtract(self.image_size, 1))
        low, high = pixels.min(1), pixels.max(1)
        forward, left, up, length, width, height, heading = boxes.T
        rotation = geometry.WrapAngleRad(-heading - math.pi / 2)
        alpha = geometry.WrapAngleRad(rotation + np.arctan2(left, forward))
        unknown = np.full(len(boxes), -1)
        place = [-left, height / 2 - up, forward, rotation]
        columns = np.column_stack(
            [unknown, unknown, alpha, low, high, height, width, length, *place]
        )
        values = np.column_stack([columns.round(4), np.asarray(scores, np.float64).round(6)])
        return Objects(types, values)[(high > low).all(1) & (forward > 0)]


def ReadObjects(path: Path, *, scored: bool = False, encoding: str | None = None) -> Objects:
    """A label file, or with `scored` a result file. Blank lines and empty files are ordinary."""
    types, rows = [], []
    for where, words in Words(path, encoding=encoding):
        if not (16 if scored else 15) <= len(words) <= 16:
            names = _FIELDS if scored else _FIELDS[:-1]
            raise DataError(
                f"{where}: it has {len(words)} fields, but a {'result' if scored else 'label'} has "
                f"{len(names)}, with spaces between them: {' '.join(names)}."
            )
        numbers = _Numbers(words[1:], _FIELDS[1:], where)
        height, width, length, *_, rotation = numbers[7:14]
        if min(height, width, length) > 0 and abs(rotation) > _MAX_RADIANS:
            raise DataError(f"{where}: rotation_y is {rotation:g}. Give radians, not degrees.")
        if not scored and words[0].lower() == "car" and height > max(length, _MAX_CAR_HEIGHT):
            raise DataError(
                f"{where}: this car is {height:g} m high and {length:g} m long. Give its height, "
                "width and length in that order."
            )
        types.append(words[0])
        rows.append([*numbers, 0.0][:15])
    return Objects(np.array(types, str), np.array(rows, np.float64).reshape(-1, 15))


def ReadCalibration(path: Path, encoding: str | None = None) -> Calibration:
    """A file of `calib/`. Only its lines P2, R0_rect and Tr_velo_to_cam are needed."""
    found = {}
    for where, (key, *words) in Words(path, encoding=encoding):
        name = key.removesuffix(":")
        name = _TRACKING_NAMES.get(name, name)
        if shape := _MATRICES.get(name):
            if len(words) != math.prod(shape):
                raise DataError(
                    f"{where}: {name} has {len(words)} numbers, but needs {math.prod(shape)}."
                )
            matrix = np.eye(4)
            numbers = _Numbers(words, [name] * len(words), where)
            matrix[: shape[0], : shape[1]] = np.reshape(numbers, shape)
            if np.linalg.matrix_rank(matrix[:3, :3]) < 3:
                raise DataError(f"{where}: {name} has no inverse, so it is no change of frame.")
            found[name] = matrix
    if missing := [name for name in _MATRICES if name not in found]:
        raise DataError(f"{path} has no line for {' or '.join(missing)}. Copy it again.")
    return Calibration(
        _UPRIGHT @ found["R0_rect"] @ found["Tr_velo_to_cam"],
        found["P2"][:3] @ _UPRIGHT.T,
        _ImageSize(principal_point=found["P2"][:2, 2]),
    )


def _ImageSize(principal_point: np.ndarray) -> tuple[int, int]:
    """Returns the size of an image centred on this point, or KITTI's if that is about the same."""
    if np.allclose(2 * principal_point, KITTI_IMAGE_SIZE, rtol=0.1):
        return KITTI_IMAGE_SIZE
    width, height = np.ceil(2 * principal_point)
    return int(width), int(height)


def CountPoints(path: Path) -> int:
    """The number of points in a scan, whose length it checks without reading it."""
    try:
        size = path.stat().st_size
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    if not size or size % _POINT_BYTES:
        raise DataError(
            f"{path} has {size:,} bytes, but a scan is one or more points of {_POINT_BYTES} bytes: "
            "x, y, z and reflectance, in float32. It is cut short, or in another format."
        )
    if size > MAX_POINTS * _POINT_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_POINTS:,} points a scan. Thin it out.")
    return size // _POINT_BYTES


def ReadScan(path: Path) -> np.ndarray:
    """float32 `[points, 4]`, less any that are not finite, as some scanners mark a lost return."""
    CountPoints(path)
    try:
        points = np.fromfile(path, "<f4").reshape(-1, 4)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    # The low half of a float64 reads as any number at all. The largest floats mark lost returns.
    sizes = np.abs(points[:_PROBED_POINTS])
    if ((sizes > 1e9) & (sizes < 1e38)).any(1).mean() > 0.05:
        raise DataError(
            f"{path} does not hold little-endian float32, since its points lie beyond any range. "
            'Save it with points.astype("<f4").tofile(path).'
        )
    # With three or five numbers a point, the coordinates take turns in the fourth column.
    if 0.05 < (points[:, 3] < -1).mean() < 0.9:
        raise DataError(
            f"{path} has coordinates where the reflectance belongs, so its points are not four "
            "numbers each. Save just x, y, z and reflectance: of nuScenes' five, the first four."
        )
    is_finite = np.isfinite(points)
    return points if is_finite.all() else points[is_finite.all(1)]


def FilesByName(folder: Path, suffix: str) -> dict[str, Path]:
    """A folder's files of one kind, by their names without the suffix."""
    paths = (folder / entry.name for entry in folders.Entries(folder))
    return {path.stem: path for path in paths if path.suffix.lower() == suffix}


def Words(path: Path, encoding: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """For each line that is not blank: its file and number, for errors, and its words."""
    for number, line in enumerate(
        text.ReadLines(path, encoding=encoding, max_chars=_MAX_LINE_CHARS), 1
    ):
        if words := line.split():
            yield f"{path}, line {number}", words


def _Numbers(words: Iterable[str], names: Iterable[str], where: str) -> list[float]:
    """Parses the words as finite numbers. `names` and `where` serve the error message."""
    numbers = []
    for word, name in zip(words, names, strict=False):
        try:
            number = float(word)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise DataError(f"{where}: {name} has {word!r}, but needs a number such as -1.5.")
        numbers.append(number)
    return numbers
