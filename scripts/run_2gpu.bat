@echo off
rem Trains on two ranks: the demo, or whatever arguments of train follow.
"%~dp0dinov2-win.bat" two-ranks %*
