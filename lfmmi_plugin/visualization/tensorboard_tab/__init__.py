"""The TensorBoard tab.

events.py       the encoding of records as summaries in event files
log_reader.py   the reader of those records, through TensorBoard's data provider
content.py      the HTML for the selected runs
plugin.py       the TensorBoard plugin, which serves that HTML
tab.js          the front end, which fetches and displays that HTML
"""
