"""From a def and the shapes of a call to code that runs: the pipeline, back ends, dispatch and caches."""
