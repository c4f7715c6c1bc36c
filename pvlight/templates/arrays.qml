<qgis version="3.22" styleCategories="Symbology|Labeling|Forms">
  <renderer-v2 type="RuleRenderer">
    <rules>
      <rule symbol="0" label="Doubtful array: existence probability under 50%" filter="existence_probability &lt; 0.5"/>
      <rule symbol="1" label="Array" filter="ELSE"/>
    </rules>
    <symbols>
      <symbol type="fill" name="0">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option name="color" value="255,0,230,70" type="QString"/>
            <Option name="outline_color" value="255,0,230,255" type="QString"/>
            <Option name="outline_width" value="0.5" type="QString"/>
          </Option>
        </layer>
      </symbol>
      <symbol type="fill" name="1">
        <layer class="SimpleFill">
          <Option type="Map">
            <Option name="color" value="255,230,0,40" type="QString"/>
            <Option name="outline_color" value="255,230,0,255" type="QString"/>
            <Option name="outline_width" value="0.5" type="QString"/>
          </Option>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
</qgis>
