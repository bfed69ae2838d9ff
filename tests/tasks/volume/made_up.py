"""Made-up volumes, in which each labelled ball has a brightness of its own."""

import nibabel
import numpy as np
import scipy.ndimage

LABELS = (0, 2, 7)
AFFINE = np.array([[0, 0, -2.0, 30], [1.0, 0, 0, -8], [0, -1.0, 0, 5], [0, 0, 0, 1]])
"""Neither upright nor even."""


def Arrays(number, shape=(16, 14, 8), channels=1):
    """An image `[x, y, z]` or `[x, y, z, channels]`, and its labels."""
    random, labels = np.random.default_rng(number), np.zeros(shape, np.uint8)
    points = np.stack(np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij"), -1)
    for value, x in zip(LABELS[1:], (0.25, 0.75), strict=True):
        centre = [x, *random.uniform(0.3, 0.7, 2)]
        labels[np.linalg.norm(points - centre, axis=-1) < 0.28] = value
    signal = (labels == LABELS[1]) * 1.0 - (labels == LABELS[2])
    image = signal[..., None] + random.normal(3, 0.1, (*shape, channels))
    image = (image * 10.0 ** (number % 3)).astype(np.float32)
    return (image if channels > 1 else image[..., 0]), labels


def Cropped(number):
    """An image that is tissue up to its edges, as a crop from within a body is, and its labels."""
    shape = (20, 20, 16)
    labels = Arrays(number, shape)[1]
    texture = scipy.ndimage.gaussian_filter(np.random.default_rng(number).normal(size=shape), 1)
    image = 100 + 40 * texture + 25 * (labels == LABELS[1]) - 45 * (labels == LABELS[2])
    return image.astype(np.float32), labels


def Save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, affine).to_filename(path)
    return path


def Write(folder, count=6, folders=("imagesTr", "labelsTr"), **options):
    """The Decathlon's layout, which every registered model reads."""
    for number in range(count):
        for name, voxels in zip(folders, Arrays(number, **options), strict=True):
            Save(folder / name / f"case_{number}.nii.gz", voxels)
    return folder


def WriteTable(folder, count=4):
    """train.csv, with a file for each of two channels, and a mask without the last slice."""
    rows = ["case,image,image_2,label,mask"]
    for number in range(count):
        image, labels = Arrays(number, channels=2)
        mask = np.ones_like(labels)
        mask[..., -1] = 0
        files = {"t1": image[..., 0], "t2": image[..., 1], "truth": labels, "roi": mask}
        for name, voxels in files.items():
            Save(folder / f"s{number}" / f"{name}.nii.gz", voxels)
        rows.append(",".join([f"s{number}", *(f"s{number}/{name}.nii.gz" for name in files)]))
    (folder / "train.csv").write_text("\n".join(rows) + "\n")
    return folder
