"""The training methods, one a file: its settings, defaults, cost, batch, loss and validation.

The settings, the planner and the doctor import these modules, so none of them imports torch. A
loss uses the methods of the tensors that it is handed.
"""
