"""Building an image for one model, on top of Stoker's own."""

from stoker.tools.build._builder import Builder, BuildFailed
from stoker.tools.build._recipe import Recipe
