#!/usr/bin/env bash
# Starts a daemon on each spare node of the allocation, runs a command, and stops the daemons.
# docs/guides/slurm.md has the details.
#
#   sbatch --nodes=10 swml.sbatch --spare 2 srun swml allreduce --embed
#   sbatch --nodes=8 --partition=gpu : --nodes=2 --partition=cpu swml.sbatch srun swml allreduce --embed
#
#SBATCH --job-name=swml
# The command can do without a spare node that fails.
#SBATCH --no-kill
set -euo pipefail

usage='usage: sbatch ... swml.sbatch [--spare N] [--interface IF] [--config FILE] COMMAND...'

fail() {
    echo "swml.sbatch: $*" >&2
    exit 2
}

# Runs on a spare node until its input ends. It prints one line: the daemon's address, or "failed".
serve() {
    local worker=$1 interface=$2 config=$3 daemon
    local socket=${TMPDIR:-/tmp}/swml-$SLURM_JOB_ID-$SLURMD_NODENAME.sock
    PATH=$PATH:/usr/sbin:/sbin
    if [[ -z $interface ]]; then
        worker=$(getent ahostsv4 "$worker" | awk '{ print $1; exit }')
        interface=$(ip -oneline route get "$worker" | sed -E 's/.* dev ([^ ]+).*/\1/')
    fi
    # A pipe keeps the token out of files and of the process list.
    swml serve --backend udp --interface "$interface" --admin-socket "$socket" \
        --token-file <(printenv SWML_TOKEN) ${config:+--config "$config"} >&2 &
    daemon=$!
    until swml show ports --admin-socket "$socket" &>/dev/null; do
        kill -0 "$daemon" 2>/dev/null || { echo failed && return; }
        sleep 0.1
    done
    ip -4 -oneline address show dev "$interface" | awk -F '[ /]+' '{ print $4; exit }'
    cat >/dev/null
    # Unlike SIGTERM, this starts no drain.
    kill -INT "$daemon"
    wait "$daemon"
}

# Starts `serve` on the spare nodes, which the arguments name to srun, and sets SWML_CONTROLLER.
start_daemons() {
    local address addresses=() node
    # The step takes all CPUs of its nodes, so Slurm puts the command's steps on the others.
    coproc step {
        # srun would take what the allocation says of the command's tasks as options of its own.
        unset "${!SLURM_NTASKS@}" "${!SLURM_NPROCS@}" "${!SLURM_DIST@}" "${!SLURM_OVERCOMMIT@}" \
            "${!SLURM_GPU@}" "${!SLURM_TRES_@}" "${!SLURM_CPUS_PER_@}" "${!SRUN_CPUS_PER_@}" \
            "${!SLURM_MEM_@}" "${!SLURM_THREADS_PER_@}" SLURM_{JOB_NODELIST,EXACT,OVERLAP,HINT,HOSTFILE}
        exec srun "$@" --job-name=swml-serve --nodes="$spare" --ntasks="$spare" --ntasks-per-node=1 \
            --whole --gres=none --immediate=100 --mpi=none --no-kill --kill-on-bad-exit=0 --wait=0 \
            bash -c "$(declare -f serve); serve \"\$@\"" serve "$first_worker" "$interface" "$config"
    }
    step_pid=$! step_input=${step[1]}
    trap stop_daemons EXIT
    for ((node = 0; node < spare; node++)); do
        read -r -t 120 address <&"${step[0]-}" || break
        [[ $address == *failed ]] || addresses+=("${address##* }")
    done
    ((${#addresses[@]})) || fail "no daemon has started"
    SWML_CONTROLLER=$(IFS=, && echo "${addresses[*]}")
    export SWML_CONTROLLER
    echo "swml.sbatch: ${#addresses[@]} of $spare daemons have started: $SWML_CONTROLLER" >&2
}

stop_daemons() {
    exec {step_input}>&-
    wait "$step_pid" || true
}

# Slurm would do this itself, were it not for --no-kill.
requeue_if_a_worker_is_down() {
    [[ -z $(sinfo --noheader --nodes="$SLURM_JOB_NODELIST" --states=down --format=%N) ]] ||
        scontrol requeue "$SLURM_JOB_ID" || true
}

# Prints a list of counts such as "2(x3),1" with one line for each node.
per_node() {
    awk -v RS=, -F '[(x)]+' '{ for (i = 0; i < (NF > 1 ? $2 : 1); i++) print $1 + 0 }' <<<"$1"
}

# Prints the workers' part of such a list.
of_workers() {
    per_node "$1" | sed -n "1,${workers}p" | uniq -c |
        awk '{ printf "%s%s%s", (NR > 1 ? "," : ""), $2, ($1 > 1 ? "(x" $1 ")" : "") }'
}

are_lines_equal() {
    (($(sort -u | wc -l) == 1))
}

# A total counts the spare nodes too. Unless all nodes have the same part of it, what is left for
# the workers would depend on which nodes Slurm happened to choose.
narrow_tasks() {
    local each=${SLURM_NTASKS_PER_NODE-} all=${#nodes[@]}
    [[ ${SLURM_DISTRIBUTION-} != arbitrary* ]] ||
        fail "--distribution=arbitrary puts tasks on the spare nodes: give it to srun instead"
    if [[ -z $each && -n ${SLURM_NTASKS-} ]]; then
        per_node "$SLURM_TASKS_PER_NODE" | are_lines_equal ||
            fail "--ntasks=$SLURM_NTASKS is spread unevenly, as $SLURM_TASKS_PER_NODE, so --spare" \
                "cannot tell how many tasks you want: give sbatch --ntasks-per-node instead"
        each=$((SLURM_NTASKS / all))
    fi
    if [[ -n $each ]]; then
        ((${SLURM_NTASKS-all * each} == all * each)) ||
            fail "--ntasks=$SLURM_NTASKS is not --ntasks-per-node=$each on all $all nodes, so" \
                "--spare cannot tell how many tasks you want: drop --ntasks"
        export SLURM_NTASKS=$((workers * each)) SLURM_NPROCS=$((workers * each))
        SLURM_TASKS_PER_NODE="$each(x$all)"
        echo "swml.sbatch: the command has $SLURM_NTASKS of the $((all * each)) tasks" >&2
    fi
    SLURM_TASKS_PER_NODE=$(of_workers "$SLURM_TASKS_PER_NODE")
}

# The same holds for --gpus, which is a list such as "8" or "a100:4,h100:4".
narrow_gpus() {
    [[ -n ${SLURM_GPUS-} ]] || return 0
    local all=$SLURM_GPUS
    scontrol --details show job "$SLURM_JOB_ID" |
        sed -nE 's/\(IDX[^)]*\)//g; s/^ *Nodes=.* GRES=//p' | are_lines_equal ||
        fail "--gpus=$all is spread unevenly, so --spare cannot tell how many GPUs you want:" \
            "give sbatch --gpus-per-node instead"
    SLURM_GPUS=$(awk -v RS=, -F : -v OFS=: -v workers="$workers" -v nodes="${#nodes[@]}" \
        '{ $NF = $NF * workers / nodes; print }' <<<"$all" | paste -sd,)
    echo "swml.sbatch: the command has $SLURM_GPUS of the $all GPUs" >&2
}

# Makes the allocation look as if it had only the workers' nodes, to srun and to mpirun.
narrow() {
    narrow_tasks
    narrow_gpus
    SLURM_JOB_CPUS_PER_NODE=$(of_workers "${SLURM_JOB_CPUS_PER_NODE-}")
    SLURM_JOB_NODELIST=$(IFS=, && scontrol show hostlist "${nodes[*]:0:workers}")
    export SLURM_NODELIST=$SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES=$workers SLURM_NNODES=$workers
}

spare=0 interface='' config=''
while [[ ${1-} == -* ]]; do
    (($# > 1)) || fail "$usage"
    case $1 in
    --spare) spare=$2 ;;
    --interface) interface=$2 ;;
    --config) config=$2 ;;
    *) fail "$usage" ;;
    esac
    shift 2
done
[[ $# -gt 0 && -n ${SLURM_JOB_NODELIST-} && $spare =~ ^(0|[1-9][0-9]*)$ ]] || fail "$usage"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A node's name in Slurm need not be one that resolves.
first_worker=$(scontrol show node "${nodes[0]}" | sed -nE 's/.*NodeAddr=([^ ]+).*/\1/p')
SWML_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
# After `sbatch --export=NONE`, srun would not pass these on.
export SWML_TOKEN SWML_RENDEZVOUS=$first_worker SLURM_EXPORT_ENV=ALL
unset SWML_CONTROLLER

if ((${SLURM_HET_SIZE-1} > 1)); then
    ((spare == 0)) || fail "the last component of a heterogeneous job is its spare nodes: drop --spare"
    group=$((SLURM_HET_SIZE - 1))
    count=SLURM_JOB_NUM_NODES_HET_GROUP_$group
    spare=${!count}
    start_daemons --het-group="$group"
elif ((spare > 0)); then
    workers=$((${#nodes[@]} - spare))
    ((workers > 0)) || fail "--spare $spare leaves none of the ${#nodes[@]} nodes for the command"
    narrow
    start_daemons --nodelist="$(IFS=, && echo "${nodes[*]:workers}")"
fi
"$@" || {
    status=$?
    requeue_if_a_worker_is_down
    exit $status
}
