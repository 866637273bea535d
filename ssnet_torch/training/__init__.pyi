from .choosing import choose_settings as choose_settings
from .datamodule import ImageDataModule as ImageDataModule
from .metrics import classification_metrics as classification_metrics
from .module import ClassifierModule as ClassifierModule
from .protocols import evaluate as evaluate
from .protocols import results_table as results_table
