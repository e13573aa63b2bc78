from .checkpoint.restoring import restore as restore
from .checkpoint.saving import save as save
from .checkpoint.storage import read_metadata as read_metadata
from .config import TrainConfig as TrainConfig
from .loop import train as train
from .metrics import read_metrics as read_metrics
