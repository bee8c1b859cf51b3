"""The objects that users hold, and the way from a call's arguments to a running kernel.

program -> function -> dispatch (parameters, arguments, outputs, cache) -> executable -> a back end
"""
