"""Proposes classes, intensity scales, spacing, patches and a step budget from the data."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lingo.core.data.readers.problems import Problems
from lingo.errors import DataError
from lingo.tasks.volume import cases, contrast, intensities, layouts, ranges
from lingo.tasks.volume.cases import Case
from lingo.tasks.volume.facts import BackgroundFirst, Facts
from lingo.tasks.volume.input_generator import VolumeInput
from lingo.tasks.volume.layouts import Description
from lingo.tasks.volume.unet import UNet

Proposals = Iterator[tuple[str, Any]]

_PASSES, _STEPS = 16, (300, 5000)
_MAX_PATCHES_PER_VISIT = 32
_WINDOW_VOXELS = 64**3
_NARROWEST_CT_RANGE = 200  # Or the noise of a scan would fill the whole scale.
_WIDEST_CT_RANGE = 600  # Of one class, which may hold a stent or a stone.
_MAX_SQUEEZE = 3
_UNNAMED_QUANTITATIVE = "quantitative"
_MIN_TO_COMPARE = 6


def FromData(p: Any, patch_voxels: int, propose_steps: bool) -> Proposals:
    """Yields the proposals, as `ProposeParams` does. Each is applied to `p` before the next."""
    catalogue = VolumeInput.Catalogue(p.input)
    catalogue.inventory.problems.Raise()
    training = VolumeInput.ExamplesFor(p.input)
    facts = {
        Case.FromFiles(example.name, example.files): Facts.FromJson(example.facts)
        for split in catalogue.splits
        for example in catalogue.Set(split)
    }
    description = None
    if p.input.use_dataset_json:
        location = Path(p.input.data_dir).expanduser()
        description = layouts.DescriptionAbove(next(iter(training)).path, location)

    counts = collections.Counter(case_facts.channels for case_facts in facts.values())
    yield "input.num_channels", max(counts, key=lambda channels: (counts[channels], channels))
    _CheckEach(
        facts,
        lambda case, case_facts: case.CheckChannels(case_facts.channels, p.input.num_channels),
    )
    yield from _Labels(p.input, facts, description)
    yield "input.use_mask", any(case.mask for case in facts)

    train = [_InClasses(Facts.FromJson(example.facts), p.input) for example in training]
    structures = [structure for case_facts in train for structure in case_facts.structures]
    yield "input.trim_padding", not any(x.is_in_padding for x in structures)
    # A network that never saw air round a body takes it for tissue.
    has_seen_air = np.mean([case_facts.statistics.has_air_margin for case_facts in train]) > 0.05
    is_air_unusual = p.input.trim_padding and not (has_seen_air or p.input.use_mask)
    has_labels_in_air = is_air_unusual and any(x.is_in_air_margin for x in structures)
    if is_air_unusual and not has_labels_in_air:
        smallest = np.min([case_facts.statistics.extent for case_facts in train], axis=0)
        yield "input.trim_air_to", tuple(float(f"{size * 2 / 3:.3g}") for size in smallest)
    yield from _Intensities(p.input, train, description)
    if p.input.seen:
        yield from _Ranges(p.input, train, facts)
        if p.input.trim_air_to or has_labels_in_air:
            yield from _AirShare(p.input, train)
    yield "input.spacing", tuple(float(f"{step:.5g}") for step in _Spacing(p.input, train))
    yield from _Patches(p, train, patch_voxels, propose_steps)


def _CheckEach(facts: Mapping[Case, Facts], check: Callable[[Case, Facts], None]) -> None:
    """Raises one DataError with the faults of all the cases."""
    problems = Problems()
    for case, case_facts in facts.items():
        try:
            check(case, case_facts)
        except DataError as error:
            problems.Add(error)
    problems.Raise()


def _Labels(p: Any, facts: Mapping[Case, Facts], description: Description | None) -> Proposals:
    """Proposes `ignore_label`, `label_values` and `label_names` from the cases' labels."""
    if description:
        yield "input.ignore_label", description.ignore_label
    values = {value for case_facts in facts.values() for value in case_facts.label_values} - {
        p.ignore_label
    }
    if not 2 <= len(values) <= cases.MAX_CLASSES:
        raise DataError(
            f"The labels in {p.data_dir} have {len(values):,} different value(s), "
            f"{sorted(values)[:10]}, but there must be 2 to {cases.MAX_CLASSES}."
        )
    ones, highs = ([x for x in facts if value in facts[x].label_values] for value in (1, 255))
    has_1_and_255 = values == {0, 1, 255}
    is_unclear = has_1_and_255 and set(p.label_values) != values and not set(ones) & set(highs)
    if is_unclear and p.seen:
        raise DataError(
            f"{ones[0].label} marks its foreground with 1, and {highs[0].label} with 255. Use one "
            "value in all the files. If they are two classes, set input.label_values:[0,1,255]."
        )
    yield "input.label_values", BackgroundFirst(values)
    if description:
        yield "input.label_names", description.NamesOf([x for x in p.label_values if x in values])


def _InClasses(facts: Facts, p: Any) -> Facts:
    """Returns the facts without structures of no foreground class, such as `ignore_label`."""
    return facts._replace(structures=[x for x in facts.structures if x.value in p.label_values[1:]])


def _Intensities(p: Any, train: Sequence[Facts], description: Description | None) -> Proposals:
    """Proposes each channel's modality, usual levels and range of labelled intensities."""
    # [case, channel, field of Levels]
    levels = np.array([facts.statistics.levels for facts in train])
    modalities = ["CT" if share >= 0.5 else "" for share in levels[..., 2].mean(axis=0)]
    for channel, name in enumerate(modalities):
        if not name and _LabelsFollowAbsoluteValues(train, channel):
            modalities[channel] = _UNNAMED_QUANTITATIVE
    if description and description.modalities:
        modalities = description.modalities
        if len(modalities) != p.num_channels:
            raise DataError(
                f"{description.path} names {len(modalities)} channel(s), {', '.join(modalities)}, "
                f"but the cases have {p.num_channels}. Add the missing files, or correct it."
            )
    yield "input.modalities", modalities
    if len(p.modalities) != p.num_channels:  # The input says so, unless there are none.
        return
    usual = np.quantile(levels[..., :2], 0.5, axis=0, method="lower")
    for channel, (dark, bright) in enumerate(usual):
        if intensities.IsCt(p.modalities[channel]) and -50 < dark < 150 and bright > 900:
            usual[channel] -= intensities.CT_OFFSET  # Air is at 0, and water at 1024.
    yield "input.usual_levels", ranges.Spans(usual.T)
    quantitative = [
        name
        for name in p.modalities
        if intensities.IsQuantitative(name) and not intensities.IsAbsolute(name)
    ]
    if quantitative:
        yield "input.quantitative", quantitative
    spans = [_LabelledRange(p, train, channel) for channel in range(p.num_channels)]
    yield "input.labelled_ranges", ranges.Spans(np.transpose(spans))


def _LabelsFollowAbsoluteValues(train: Sequence[Facts], channel: int) -> bool:
    """Whether a class begins at about one value in every case, however bright the tissue is.

    That is so for PET with lesions above some SUV. In MRI, a class's values follow the scan's gain.
    """
    by_class = collections.defaultdict(list)
    for facts in train:
        for structure in facts.structures:
            lowest, (tissue, _) = structure.ranges[channel][0], facts.moments[channel]
            if 0 < tissue < lowest:
                by_class[structure.value].append([lowest, lowest / tissue])
    for rows in by_class.values():
        absolute, relative = np.ptp(np.percentile(np.log(rows), [25, 75], axis=0), axis=0)
        if len(rows) >= _MIN_TO_COMPARE and relative > max(3 * absolute, 0.1):
            return True
    return False


def _LabelledRange(p: Any, train: Sequence[Facts], channel: int) -> tuple[float, float]:
    """The range that holds each class's intensities in its median case, however rare the class."""
    modality, by_class = p.modalities[channel], collections.defaultdict(list)
    is_absolute = intensities.IsAbsolute(modality, p.quantitative)
    for facts in train:
        origin, unit = (0.0, 1.0) if is_absolute else facts.moments[channel]
        if intensities.IsCt(modality):
            origin = facts.statistics.levels[channel].Offset(p.usual_levels[channel])
        for structure in facts.structures:
            by_class[structure.value].append(np.subtract(structure.ranges[channel], origin) / unit)
    medians = [np.median(spans, axis=0) for spans in by_class.values()] or [np.zeros(2)]
    if modality in p.quantitative:  # The tissue that a lesion is told from may lie down to 0.
        low, high = _LinearRange(medians, is_ct=False)
        return min(low, 0.0), max(high, 0.0)
    if is_absolute:
        return _LinearRange(medians, intensities.IsCt(modality))
    return float(np.min(medians)), float(np.max(medians))


def _LinearRange(spans: Sequence[np.ndarray], is_ct: bool) -> tuple[float, float]:
    """Returns the range of intensities to map linearly, given each class's span.

    It starts from the class nearest to 0, and adds the others that do not widen it much.

    A class that is left out, such as metal beside soft tissue, lies where the scale is logarithmic.
    """
    narrowest = _NARROWEST_CT_RANGE if is_ct else 0
    if is_ct:
        reach = np.array([-_WIDEST_CT_RANGE, _WIDEST_CT_RANGE])
        spans = [span.clip(*(np.clip(0, *span) + reach)) for span in spans]
    (low, high), *others = sorted((span.tolist() for span in spans), key=lambda x: max(map(abs, x)))
    widest = _MAX_SQUEEZE * max(high - low, narrowest or max(abs(low), abs(high)))
    for class_low, class_high in others:
        if max(high, class_high) - min(low, class_low) <= widest:
            low, high = min(low, class_low), max(high, class_high)
    lack = max(0, narrowest - (high - low))
    return low - lack / 2, high + lack / 2


def _Ranges(p: Any, train: Sequence[Facts], facts: Mapping[Case, Facts]) -> Proposals:
    """Refuses a case that is unlike the rest, and proposes the ranges in `input.seen`."""
    all_statistics = [ranges.InHounsfieldUnits(measured.statistics, p) for measured in train]
    yield "input.seen.oriented", any(measured.is_oriented for measured in all_statistics)
    usual_spacing = np.quantile(
        [measured.spacing for measured in all_statistics], 0.5, axis=0, method="lower"
    )

    def CheckCase(case: Case, measured: Facts) -> None:
        with case.Naming():
            statistics = ranges.InHounsfieldUnits(measured.statistics, p)
            ranges.CheckAmongCases(statistics, usual_spacing, p)

    _CheckEach(facts, CheckCase)
    levels = np.array([measured.levels for measured in all_statistics])
    yield "input.seen.spacings", ranges.Spans([measured.spacing for measured in all_statistics])
    yield "input.seen.extents", ranges.Spans([measured.extent for measured in all_statistics])
    yield "input.seen.dark_levels", ranges.Spans(levels[..., 0])
    yield "input.seen.bright_levels", ranges.Spans(levels[..., 1])
    yield "input.seen.middles", ranges.Spans([measured.middles for measured in all_statistics])
    by_channel = zip(*(measured.layouts for measured in all_statistics), strict=True)
    yield "input.seen.layouts", list(map(contrast.UsualLayout, by_channel))
    yield (
        "input.seen.tilts",
        ranges.Spans(np.round([measured.tilts for measured in all_statistics], 1) + 0.0),
    )


def _AirShare(p: Any, train: Sequence[Facts]) -> Proposals:
    """Lets prediction refuse a scan with much more air than the network has learnt to ignore."""
    if not any(intensities.IsAbsolute(name, p.quantitative) for name in p.modalities):
        yield "input.seen.air_share", round(max(facts.statistics.air_share for facts in train), 2)


def _Spacing(p: Any, train: Sequence[Facts]) -> np.ndarray:
    """Returns the median spacing, or a finer one along an axis where a class is often thinner."""
    limits = [np.median([facts.statistics.spacing for facts in train], axis=0)]
    if p.keep_thin_labels:
        for value in p.label_values[1:]:
            if sizes := [
                x.thickness for facts in train for x in facts.structures if x.value == value
            ]:
                limits.append(np.quantile(sizes, 0.25, axis=0, method="lower"))
    return np.asarray(np.min(limits, axis=0))


def _Patches(p: Any, train: Sequence[Facts], patch_voxels: int, propose_steps: bool) -> Proposals:
    """Proposes the strides, the shapes of patches and windows, and the number of steps."""
    if p.input.trim_padding:
        extents = np.array([facts.statistics.extent for facts in train])
    else:
        extents = np.array([np.multiply(facts.shape, facts.statistics.spacing) for facts in train])
    shapes = (extents / p.input.spacing).round()
    typical, network = np.median(shapes, axis=0), p.task.network
    if issubclass(network.cls, UNet):
        yield "task.network.strides", Strides(typical, p.input.spacing, len(network.dims) - 1)
    multiples = network.cls.Multiples(network)
    yield "input.patch_shape", PatchShape(typical, p.input.spacing, multiples, patch_voxels)
    if network.cls.Margin(network):  # A larger window spends less of its work on the margin.
        covering = -(-shapes.max(axis=0) // multiples) * multiples
        largest = max(_WINDOW_VOXELS, math.prod(p.input.patch_shape))
        yield "task.window_shape", PatchShape(covering, p.input.spacing, multiples, largest)

    patches = np.maximum(shapes / p.input.patch_shape, 1).prod(axis=1)
    yield "input.patches_per_visit", min(int(np.median(patches)), _MAX_PATCHES_PER_VISIT)
    if propose_steps:
        per_pass = patches.sum() / p.input.batch_size
        steps = np.clip(round(_PASSES * per_pass, -2), *_STEPS)
        if not VolumeInput.Catalogue(p.input).inventory.is_format_1:  # That run keeps its length.
            steps = max(steps, per_pass / p.train.accumulation_steps)
        yield "task.train.max_steps", math.ceil(steps)


def Strides(shape: Any, spacing: Sequence[float], count: int) -> list[tuple[int, ...]]:
    """Returns a U-Net's strides. Each halves the axes with the finest voxels, unless short.

    >>> Strides([200, 200, 20], [1, 1, 5], 3)
    [(2, 2, 1), (2, 2, 1), (2, 2, 2)]
    """
    strides, coarseness = [], np.ones(3)
    for _ in range(count):
        steps = spacing * coarseness
        is_long = np.divide(shape, coarseness) >= 6
        stride = 1 + (is_long & (steps < 2 * steps[is_long].min(initial=np.inf)))
        strides.append(tuple(stride.tolist()))
        coarseness *= stride
    return strides


def PatchShape(
    shape: Any, spacing: Sequence[float], multiples: Sequence[int], most_voxels: int
) -> tuple[int, ...]:
    """About `shape`, in whole multiples, cut down along its longest side until it is small enough.

    >>> PatchShape([240, 240, 30], [1, 1, 4], [8, 8, 2], 64**3)
    (96, 104, 26)
    """
    size = np.maximum(np.rint(np.divide(shape, multiples)), 1).astype(int) * multiples
    while size.prod() > most_voxels and (can_shrink := size > multiples).any():
        axis = (size * spacing * can_shrink).argmax()
        size[axis] -= multiples[axis]
    return tuple(size.tolist())
