# CollegeMsg: timed messages between students, with no features.
reader: collegemsg
root: data       # the folder that holds CollegeMsg.txt
split: null      # [train, val, test] shares, by time; null is 70/15/15
