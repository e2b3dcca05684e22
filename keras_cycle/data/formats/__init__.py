"""Readers and writers of file formats. A format's library is imported only when it is used."""

from pathlib import Path

# The suffixes of each format whose files are decoded, by the name of its module.
SUFFIXES = {
    "images": (".png", ".jpg", ".jpeg"),
    "tiff": (".tif", ".tiff"),
    "netcdf": (".nc", ".nc4", ".cdf"),
    "nifti": (".nii", ".nii.gz"),
    "hdf5": (".h5", ".hdf5"),
    "tables": (".csv", ".tsv"),
}
IMAGE_FORMATS = ("images", "tiff")


def get_format(path: Path) -> str | None:
    """Returns the key of `SUFFIXES` that the name of `path` ends with, if any."""
    name = path.name.lower()
    return next((key for key, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)
