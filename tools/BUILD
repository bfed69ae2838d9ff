exports_files(["launcher.sh.tpl"])
