"""From a Def to flat nests, with a folder for each step. `driver/pipeline.py` lists the passes in order."""
