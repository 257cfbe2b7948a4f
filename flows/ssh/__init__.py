"""`fournee run --on HOST`: a run on another machine, through the user's own `ssh`.

At home, session.py checks the experiment, sends its shipment, follows the job and fetches its work.
On the host, agent.py answers one connection, and job.py is the run, which outlives it.
"""
