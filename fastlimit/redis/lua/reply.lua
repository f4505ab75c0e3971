local fits, standings = apply(1, true)
if fits == nil then return -1 end
if verb ~= HIT and verb ~= PEEK then return fits and 1 or 0 end
return pack(">BI8I8", fits and 1 or 0, now_s, now_ns) .. standings
