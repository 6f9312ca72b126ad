"""Why a file is left out. Manifests and tables of predictions hold these texts."""

NOT_AN_IMAGE = "not an image"
HIDDEN = "hidden"
IN_HIDDEN_FOLDER = "in a hidden folder"
UNKNOWN_FORMAT = "in a format that cannot be read"
NEEDS_PYDICOM = "DICOM, for which pydicom is not installed"
NO_PIXELS = "DICOM without an image"
DAMAGED_ARCHIVE = "an archive that cannot be read"
MISSING = "missing"
BLANK = "blank, or without data"
FILTERED = "ruled out by --include or --exclude"
OWN_OUTPUT = "written by an earlier command"
LISTED_TWICE = "listed twice"
UNPACKED = "also there unpacked"
FURTHER_IMAGE = "a further image of a WebDataset sample"
MASK = "a mask"
UNUSED_MASK = "a mask that is not used"
OTHER_SPLIT = "in a split that is not used"
SHARES_GROUP = "in a group with held-out images"
NOT_IN_THIS_RUN = "not among the images that this run began with"

# Nobody would expect a prediction for such a file, so a table of them does not mention it.
GO_WITHOUT_SAYING = {NOT_AN_IMAGE, IN_HIDDEN_FOLDER, FILTERED, OWN_OUTPUT, LISTED_TWICE, UNPACKED, MASK, UNUSED_MASK}
