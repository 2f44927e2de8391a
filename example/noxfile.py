from diagdist.matrix import add_nox_sessions

add_nox_sessions()
