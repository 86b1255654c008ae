#compdef forkctl
# forkctl itself says what can come next. Where it knows nothing, zsh offers files.
local -a candidates
candidates=(${(f)"$(${words[1]} __complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
compadd -a candidates || _files
