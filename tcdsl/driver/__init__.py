"""From a def and the shapes of a call to code that runs: the pipeline, back ends, dispatch and caches.

Origin                          a checked def
Routine                         an Origin and a target: what lies under a Function, and what frameworks work with
routine.signature(arguments)    ->  CallSignature: a call's sizes, strides and types
routine.prepare(signature)      ->  PreparedCall: its outputs' layouts, its workspace and its entry point
routine.bind(layouts)           ->  that, or a BoundCall: a kernel with run-time sizes, at those of one call

`cpu`, `cuda` and `interpreted` each have a kind of PreparedCall. `dispatch` makes calls on NumPy's and a GPU's arrays.
"""
