# shellcheck shell=bash
# forkctl itself says what can come next. Where it knows nothing, bash offers files.
_forkctl() {
  local cur words cword
  _get_comp_words_by_ref -n := cur words cword
  mapfile -t COMPREPLY < <("$1" __complete "${words[@]:1:cword-1}" "$cur" 2>/dev/null)
  __ltrim_colon_completions "$cur"
}
complete -o default -F _forkctl forkctl
