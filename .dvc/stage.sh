# Runs a stage with the Python that has Fournée, so that dvc.yaml's commands are the same however
# DVC was started: by the flow, from an active environment, or as .venv/bin/dvc.

dvc_python() {
    if [ -r "/proc/$PPID/cmdline" ]; then
        tr '\0' '\n' < "/proc/$PPID/cmdline" | head -n 1
    else
        ps -o comm= -p "$PPID"
    fi
}

has_fournee() {
    case "${1##*/}" in [Pp]ython*) "$1" -P -c 'import fournee.tasks' 2> /dev/null ;; *) false ;; esac
}

if [ -n "$FOURNEE_PYTHON" ]; then
    exec "$FOURNEE_PYTHON" -P -m fournee.tasks "$@"
fi
for python in "$(dvc_python)" python python3 .venv/bin/python; do
    if has_fournee "$python"; then
        exec "$python" -P -m fournee.tasks "$@"
    fi
done
echo "No Python with Fournée was found. Activate its environment, or set FOURNEE_PYTHON." >&2
exit 1
