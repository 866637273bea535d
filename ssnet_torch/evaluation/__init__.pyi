from .choosing import Trial as Trial
from .choosing import choose_settings as choose_settings
from .metrics import classification_metrics as classification_metrics
from .protocols import evaluate as evaluate
from .results import Result as Result
from .results import results_table as results_table
