# shellcheck shell=bash
# From forkd --help.
_forkd() {
  local flags
  [[ $2 == -* ]] || return 0
  flags=$("$1" --help | grep -oE -- '--[a-z-]+' | sort -u)
  mapfile -t COMPREPLY < <(compgen -W "$flags" -- "$2")
}
complete -o default -F _forkd forkd
