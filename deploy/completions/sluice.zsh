#compdef sluice
# The program itself says what may follow, from its table of options.

local -a choices
choices=(${(f)"$(${~words[1]} --complete ${words[2,CURRENT-1]} 2>/dev/null)"})
if ((${#choices})); then
  compadd -- $choices
else
  _files
fi
