from .choosing import choose_settings as choose_settings
from .datamodule import ImageDataModule as ImageDataModule
from .metrics import classification_metrics as classification_metrics
from .module import ClassifierModule as ClassifierModule
from .protocols import evaluate as evaluate
from .results import Result as Result
from .results import results_table as results_table
from .solving import outputs_for as outputs_for
