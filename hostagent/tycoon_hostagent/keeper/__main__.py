import sys

from tycoon_hostagent.keeper.process import main

main(int(sys.argv[1]))
