# Leads an external engine's process group, and ends the engine when the worker ends.
# $0 is the engine's private folder.

# When the worker dies while the engine is stopped, the kernel sends the whole group SIGHUP.
trap '' HUP INT TERM

# However the worker ends, this script's input closes.
read -r _

kill_tree() {
  for child in $(cat /proc/"$1"/task/*/children); do
    kill_tree "$child"
  done
  kill -s KILL "$1"
}

# A descendant may have left the group, so it is looked for below each of the group's members.
exec 2>/dev/null
for stat in /proc/[0-9]*/stat; do
  read -r line <"$stat" || continue
  pid=${line%% *}
  after_name=${line##*) }
  from_group=${after_name#* * }
  if [ "${from_group%% *}" = $$ ] && [ "$pid" != $$ ]; then
    kill_tree "$pid"
  fi
done

rm -rf "$0"
kill -s KILL 0
