"""Reads a catalogue as the trainer does, for the tests of each task's layouts."""


def Open(cls, location, **params):
    """The catalogue, once it is known to have a training set and no faults."""
    catalogue = cls.Catalogue(cls.Params(data_dir=str(location), **params))
    catalogue.inventory.problems.Raise()
    catalogue.Set("train")
    return catalogue


def Sets(cls, location, **params):
    """The examples of each set."""
    catalogue = Open(cls, location, **params)
    return {split: list(catalogue.Set(split)) for split in catalogue.splits}


def Notes(cls, location, **params):
    """What the summary says of the files."""
    return " ".join(Open(cls, location, **params).inventory.notes)


def WriteFiles(root, files):
    """Writes each text or bytes under its name."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root
