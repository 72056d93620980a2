# fish completion for sluice. The program itself says what may follow, from its table of options.

function __sluice_choices
    set -l words (commandline -opc)
    set -l program $words[1]
    set -e words[1]
    set -l choices ($program --complete $words 2>/dev/null)
    if set -q choices[1]
        printf '%s\n' $choices
    else
        __fish_complete_path (commandline -ct)
    end
end

complete -c sluice -f -a '(__sluice_choices)'
