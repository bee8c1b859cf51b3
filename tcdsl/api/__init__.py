"""The objects that users hold: Programs, Functions and Kernels.

A Function matches a call's arguments to its parameters. It hands them to a framework's adapter (`frameworks`) if
they are that framework's arrays, and otherwise to `driver.dispatch`, as views if need be (`kinds`).
"""
