# shellcheck shell=bash
# Sourced by distributed.yml. Installs the checked-out diagdist, with the extra in $1, and sets $python.
python -I -m venv --clear "$RUNNER_TEMP/diagdist"
python=$RUNNER_TEMP/diagdist/bin/python
[ -e "$python" ] || python=$RUNNER_TEMP/diagdist/Scripts/python.exe
"$python" -I -m pip install --quiet "./.diagdist-tool${1:+[$1]}"
