from .grid import gallery as gallery
from .pipeline import explanation as explanation
from .pipeline import stages as stages
from .scores import comparison as comparison
from .scores import confusion as confusion
