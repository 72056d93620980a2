# bash completion for sluice. The program itself says what may follow, from its table of options.

_sluice() {
  local program=${COMP_WORDS[0]/#\~/$HOME} choices
  choices=$("$program" --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" 2>/dev/null)
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "${COMP_WORDS[COMP_CWORD]}")
}

complete -o default -F _sluice sluice
