from .checkpoints import restore as restore
from .checkpoints import save as save
from .config import TrainConfig as TrainConfig
from .loop import train as train
from .storage import read_metadata as read_metadata
